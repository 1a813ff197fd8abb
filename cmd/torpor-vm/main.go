// Torpor-vm is the process of one running sandbox. It is started by the sandbox package, with
// everything that it needs as open descriptors, and is of no use by hand.
package main

import (
	"fmt"
	"os"

	"github.com/torpor/torpor/internal/base/quiet"
	"github.com/torpor/torpor/internal/vm/host"
)

func main() {
	quiet.SpareLoneCPU()
	if err := host.Run(); err != nil {
		fmt.Fprintln(os.Stderr, "torpor-vm:", err)
		os.Exit(1)
	}
}
