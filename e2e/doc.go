// Package e2e holds the tests that boot Linux. "make test-linux" runs them on this host's KVM
// if that can run Linux, and in the rig if not. They share one home and one boot of the base template.
package e2e
