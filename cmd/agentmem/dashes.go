package main

import (
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/cobra"
)

// takesText marks a command whose argument is free text.
var takesText = map[string]string{"text": "yes"}

var (
	longFlag  = regexp.MustCompile(`^--([\w-]+)(=|$)`)
	shortFlag = regexp.MustCompile(`^-([a-zA-Z])(=|-?\d|$)`)
)

// protectText lets a query such as "-draft" or a memory such as "- buy milk" be
// given without "--" before it. It does so only for a command's sole argument,
// so that a mistyped flag is still an error.
func protectText(root *cobra.Command, args []string) []string {
	cmd, rest, err := root.Find(args)
	if err != nil || cmd.Annotations["text"] == "" || slices.Contains(rest, "--") {
		return args
	}
	cmd.InitDefaultHelpFlag()
	var texts []int
	for i := 0; i < len(rest); i++ {
		if m := longFlag.FindStringSubmatch(rest[i]); m != nil {
			if f := cmd.Flag(m[1]); f != nil && f.NoOptDefVal == "" && m[2] == "" {
				i++ // its value
			}
		} else if m := shortFlag.FindStringSubmatch(rest[i]); m != nil && cmd.Flags().ShorthandLookup(m[1]) != nil {
			if m[1] != "h" && m[2] == "" {
				i++
			}
		} else {
			texts = append(texts, i)
		}
	}
	if len(texts) != 1 || !strings.HasPrefix(rest[texts[0]], "-") {
		return args
	}
	at := texts[0]
	return slices.Concat([]string{cmd.Name()}, rest[:at], rest[at+1:], []string{"--", rest[at]})
}
