// Torpor-init is process 1 of every Linux guest. It is not for use on a host.
package main

import "github.com/torpor/torpor/guest"

func main() { guest.Main() }
