//go:build kvm

package main

import "testing"

func TestProbeScripts(t *testing.T) { runScripts(t, "testdata/probe") }
