// Pack writes the userland archive to standard output: busybox binaries, a
// link to one for each command, and the few files that make a root filesystem.
//
//	pack BUSYBOX 'COMMAND...' [BUSYBOX 'COMMAND...']...
//
// Everything lies under /userland, which init mounts as the lowest layer of
// the guest's root, or deletes when the guest has a root disk.
package main

import (
	"bufio"
	"log"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/u-root/u-root/pkg/cpio"
)

func main() {
	log.SetFlags(0)
	if len(os.Args) < 3 || len(os.Args)%2 == 0 {
		log.Fatal("usage: pack BUSYBOX 'COMMAND...' [BUSYBOX 'COMMAND...']...")
	}
	if err := pack(os.Args[1:]); err != nil {
		log.Fatalf("pack: %v", err)
	}
}

func pack(args []string) error {
	records := []cpio.Record{
		cpio.Directory(".", 0o755),
		cpio.Directory("etc", 0o755),
		cpio.Directory("home", 0o755),
		cpio.Directory("root", 0o700),
		cpio.Directory("usr", 0o755),
		cpio.Directory("usr/bin", 0o755),
		cpio.Directory("var", 0o755),
		cpio.Symlink("bin", "usr/bin"),
		cpio.StaticFile("etc/passwd", "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n", 0o644),
		cpio.StaticFile("etc/group", "root:x:0:\nnogroup:x:65534:\n", 0o644),
	}
	for pair := range slices.Chunk(args, 2) {
		binary, err := os.ReadFile(pair[0])
		if err != nil {
			return err
		}
		name := path.Base(pair[0])
		records = append(records, cpio.StaticFile("usr/bin/"+name, string(binary), 0o755))
		for _, command := range strings.Fields(pair[1]) {
			records = append(records, cpio.Symlink("usr/bin/"+command, name))
		}
	}
	for i := range records {
		records[i].Name = path.Join("userland", records[i].Name)
	}
	cpio.MakeAllReproducible(records)

	out := bufio.NewWriter(os.Stdout)
	archive := cpio.Newc.Writer(out)
	if err := cpio.WriteRecords(archive, records); err != nil {
		return err
	}
	if err := cpio.WriteTrailer(archive); err != nil {
		return err
	}
	return out.Flush()
}
