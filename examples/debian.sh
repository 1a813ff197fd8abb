#!/bin/bash
# debian.sh [ROOTFS]: real work survives a snapshot. In a Debian sandbox, Python
# holds 100 MB in memory beside a git checkout with edits that were never
# synced. The sandbox is destroyed, and restored by each way of paging.
#
# ROOTFS is made with debootstrap if it does not exist, which needs root and the
# network; MIRROR names a Debian mirror. "debian.sh --make-only ROOTFS" stops there.
set -euo pipefail

make_only=false
[[ ${1-} != --make-only ]] || { make_only=true && shift; }
rootfs=${1:-debian-rootfs}
if [[ ! -e $rootfs ]]; then
	debootstrap --variant=minbase --include=python3,git bookworm "$rootfs.partial" ${MIRROR:+"$MIRROR"}
	rm -f "$rootfs.partial"/var/cache/apt/archives/*.deb
	mv "$rootfs.partial" "$rootfs"
fi
! $make_only || exit 0

VMMCTL_HOME=$(mktemp -d)
export VMMCTL_HOME
trap 'vmmctl rm -f work mmap uffd &>/dev/null || true; rm -rf "$VMMCTL_HOME"' EXIT

vmmctl template build debian --rootfs "$rootfs" --memory 512M \
	--run 'git init -q -b main /project && cd /project && echo "first draft" >notes.txt && git add . &&
		git -c user.name=Example -c user.email=example@example.com commit -qm "Add notes"' \
	--run 'mkfifo /tmp/question /tmp/answer'
vmmctl run -d --name work --template debian

vmmctl exec -d work -- python3 -c '
import hashlib, os
data = os.urandom(100_000_000)
while True:
    with open("/tmp/question") as question:
        question.read()
    with open("/tmp/answer", "w") as answer:
        print("pid", os.getpid(), "sha256", hashlib.sha256(data).hexdigest(), file=answer)
' >/dev/null
ask() { vmmctl exec "$1" -- sh -c 'echo >/tmp/question; cat /tmp/answer'; }
edits() { vmmctl exec -w /project "$1" -- sh -c 'git status --short; cat notes.txt plan.txt'; }

# The edits come last, so that they are still only in the guest's page cache.
before=$(ask work)
vmmctl exec -w /project work -- sh -c 'echo "second draft" >>notes.txt; echo "a plan" >plan.txt'
before+=$'\n'$(edits work)
printf 'Before the snapshot:\n%s\n' "$before"
vmmctl snapshot work --tag edited
vmmctl rm -f work

for paging in mmap uffd; do
	vmmctl restore edited --name $paging --paging $paging
	after=$(ask $paging)$'\n'$(edits $paging)
	printf 'After a restore with --paging %s:\n%s\n' $paging "$after"
	if [[ $after != "$before" ]]; then
		echo 'The sandbox has changed.' >&2
		exit 1
	fi
	vmmctl rm -f $paging
done
echo 'Both restores had the same process, data and edits.'
