// Pack writes the userland archive to standard output: a busybox binary, a
// link to it for each command, and the few files that make a root filesystem.
//
//	pack BUSYBOX COMMAND...
//
// Everything lies under /userland, which init mounts as the lowest layer of
// the guest's root, or deletes when the guest has a root disk.
package main

import (
	"bufio"
	"log"
	"os"
	"path"

	"github.com/u-root/u-root/pkg/cpio"
)

func main() {
	log.SetFlags(0)
	if len(os.Args) < 3 {
		log.Fatal("usage: pack BUSYBOX COMMAND...")
	}
	if err := pack(os.Args[1], os.Args[2:]); err != nil {
		log.Fatalf("pack: %v", err)
	}
}

func pack(busybox string, commands []string) error {
	binary, err := os.ReadFile(busybox)
	if err != nil {
		return err
	}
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
		cpio.StaticFile("usr/bin/bb", string(binary), 0o755),
	}
	for _, command := range commands {
		records = append(records, cpio.Symlink("usr/bin/"+path.Base(command), "bb"))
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
