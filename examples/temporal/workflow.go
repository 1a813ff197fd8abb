package main

import (
	"cmp"
	"time"

	"go.temporal.io/sdk/temporal"
	"go.temporal.io/sdk/workflow"
)

const (
	// proposalQuery returns Prepare's output, once the sandbox is asleep.
	proposalQuery = "proposal"
	// decisionSignal carries true or false.
	decisionSignal = "decision"

	decisionTimeout = 30 * 24 * time.Hour
)

// A Task is two commands for one sandbox, with a person's decision between them.
type Task struct {
	Template string   `json:"template"`
	Prepare  []string `json:"prepare"`
	Apply    []string `json:"apply"`
}

// An Outcome has Apply's output, if it was approved.
type Outcome struct {
	Approved bool   `json:"approved"`
	Output   string `json:"output"`
}

// Approval runs a Task. While it waits, it holds no worker, no VM and no lease.
func Approval(ctx workflow.Context, task Task) (outcome Outcome, err error) {
	ctx = workflow.WithActivityOptions(ctx, workflow.ActivityOptions{
		StartToCloseTimeout: time.Hour,
		HeartbeatTimeout:    6 * heartbeatInterval,
		RetryPolicy:         &temporal.RetryPolicy{MaximumAttempts: 10},
		WaitForCancellation: true,
	})
	var host *Host // only names the activities
	name := "task-" + workflow.GetInfo(ctx).OriginalRunID
	defer func() {
		ctx, _ := workflow.NewDisconnectedContext(ctx) // a cancelled workflow cleans up too
		err = cmp.Or(err, workflow.ExecuteActivity(ctx, host.Discard, name).Get(ctx, nil))
	}()

	var proposal *string
	if err := workflow.SetQueryHandler(ctx, proposalQuery, func() (*string, error) { return proposal, nil }); err != nil {
		return outcome, err
	}
	if err := workflow.ExecuteActivity(ctx, host.Create, name, task.Template).Get(ctx, nil); err != nil {
		return outcome, err
	}
	if err := workflow.ExecuteActivity(ctx, host.Run, name, task.Prepare).Get(ctx, &proposal); err != nil {
		return outcome, err
	}

	workflow.GetSignalChannel(ctx, decisionSignal).ReceiveWithTimeout(ctx, decisionTimeout, &outcome.Approved)
	if !outcome.Approved {
		return outcome, ctx.Err()
	}
	err = workflow.ExecuteActivity(ctx, host.Run, name, task.Apply).Get(ctx, &outcome.Output)
	return outcome, err
}
