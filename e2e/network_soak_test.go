//go:build linuxguest && soak

package e2e

import (
	"fmt"
	"net/http"
	"net/http/cgi"
	"net/http/httptest"
	"os"
	"os/exec"
	"testing"

	"github.com/torpor/torpor/sandbox"
	"github.com/torpor/torpor/template"
)

// debianTemplate returns the name of a template with git and Python, which it builds at first use.
func debianTemplate(t *testing.T) string {
	const name = "soak-debian"
	built, err := home.Templates()
	check(t, err)
	for _, found := range built {
		if found.Name == name {
			return name
		}
	}
	rootfs := os.Getenv("DEBIAN_ROOTFS")
	if rootfs == "" {
		t.Fatal("DEBIAN_ROOTFS must name a root with git and python3; make soak makes one")
	}
	_, err = home.BuildTemplate(t.Context(), template.Spec{Name: name, Rootfs: rootfs, Egress: []string{"none"}})
	check(t, err)
	return name
}

// makeOrigins makes a git repository, and an apt repository with one package. It prints the repository's head.
const makeOrigins = `set -e
	git init -q -b main project
	head -c 3000000 /dev/urandom >project/data
	git -C project add .
	git -C project -c user.name=Test -c user.email=test@example.com commit -qm 'Add data'

	mkdir -p -m 755 package/DEBIAN package/usr/bin apt
	printf '#!/bin/sh\necho installed\n' >package/usr/bin/greet
	chmod 755 package/usr/bin/greet
	printf 'Package: greet\nVersion: 1\nArchitecture: all\nMaintainer: Test <test@example.com>\nDescription: a test\n' >package/DEBIAN/control
	dpkg-deb --root-owner-group --build package apt/greet.deb >&2
	{
		cat package/DEBIAN/control
		echo "Filename: ./greet.deb"
		echo "Size: $(wc -c <apt/greet.deb)"
		echo "SHA256: $(sha256sum apt/greet.deb | cut -c1-64)"
	} >apt/Packages
	git -C project rev-parse HEAD`

func TestSoakDebianClonesAndInstalls(t *testing.T) {
	dir := t.TempDir()
	prepare := exec.Command("sh", "-c", makeOrigins)
	prepare.Dir, prepare.Stderr = dir, t.Output()
	head, err := prepare.Output()
	check(t, err)
	git, err := exec.LookPath("git")
	check(t, err)
	gitServer := httptest.NewServer(&cgi.Handler{Path: git, Args: []string{"http-backend"}, Env: []string{"GIT_PROJECT_ROOT=" + dir, "GIT_HTTP_EXPORT_ALL=1"}})
	t.Cleanup(gitServer.Close)
	aptServer := httptest.NewServer(http.FileServer(http.Dir(dir + "/apt")))
	t.Cleanup(aptServer.Close)
	gitRule, gitAddr := viaGateway(gitServer.Listener)
	aptRule, aptAddr := viaGateway(aptServer.Listener)

	s := create(t, sandbox.Options{Template: debianTemplate(t), Egress: []string{gitRule, aptRule}})
	cloned := sh(t, s, fmt.Sprintf("git clone -q http://%s/project /project && cd /project && git fsck && git rev-parse HEAD", gitAddr))
	if cloned+"\n" != string(head) {
		t.Errorf("the clone is at %s, and the origin at %s", cloned, head)
	}
	suspend(t, s)
	t.Log(sh(t, s, fmt.Sprintf(`set -e
		rm -rf /etc/apt/sources.list.d/* /var/lib/apt/lists/*
		echo 'deb [trusted=yes] http://%s/ ./' >/etc/apt/sources.list
		apt-get -q update
		DEBIAN_FRONTEND=noninteractive apt-get -qy install greet`, aptAddr)))
	if got := output(t, s, "greet"); got != "installed" {
		t.Errorf("the package's program printed %q", got)
	}
}
