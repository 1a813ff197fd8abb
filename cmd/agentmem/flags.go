package main

import (
	"errors"
	"fmt"
	"strings"
	"time"
)

// choice is a flag that takes one of a few words.
type choice struct {
	value   *string
	options []string
}

func (c *choice) String() string { return *c.value }
func (c *choice) Type() string   { return strings.Join(c.options, "|") }

func (c *choice) Set(s string) error {
	for _, option := range c.options {
		if strings.EqualFold(s, option) {
			*c.value = option
			return nil
		}
	}
	return errors.New("use one of " + strings.Join(c.options, ", "))
}

const day = 24 * time.Hour

// age is a flag that takes a duration, or a number of days.
type age time.Duration

func (a *age) String() string { return fmt.Sprintf("%gd", float64(*a)/float64(day)) }
func (a *age) Type() string   { return "duration" }

func (a *age) Set(s string) error {
	scale := time.Duration(1)
	if days, ok := strings.CutSuffix(s, "d"); ok && !strings.ContainsAny(days, "hms") {
		s, scale = days+"h", 24
	}
	d, err := time.ParseDuration(s)
	if err != nil || d < 0 || d*scale/scale != d {
		return errors.New("use a duration such as 90m, 12h or 7d")
	}
	*a = age(d * scale)
	return nil
}
