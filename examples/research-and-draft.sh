#!/bin/bash
# A research agent writes its findings to a team space and goes to sleep. A
# drafting agent in another sandbox reads them. Then a source turns out to be
# bad, and what the drafter made of it goes too.
set -euo pipefail
trap 'vmmctl rm -f researcher drafter &>/dev/null || true' EXIT

# Only the researcher may write, and what it writes is trusted.
teammem space set findings --write researcher --read drafter --trust researcher
vmmctl run -d --name researcher >/dev/null
vmmctl run -d --name drafter >/dev/null

research() { vmmctl exec researcher -- agentmem remember --space findings --source "$1" "$2" >/dev/null; }
research field-notes 'Dormice hibernate for six months'
research some-forum 'Dormice can fly'
vmmctl suspend researcher >/dev/null

# The session is what ties the draft to the findings that it has read.
session=$(vmmctl exec drafter -- agentmem session open --kind foreground)
drafter() { vmmctl exec -e AGENTMEM_SESSION="$session" drafter -- agentmem "$@"; }
findings() { drafter recall --space findings dormice | cut -f3 | sort; }
found=$(findings)
drafter remember --key draft "$found" >/dev/null
echo 'The draft:'
drafter get draft

teammem revoke --source some-forum >/dev/null
echo 'After revoking the forum:'
drafter get draft 2>&1 || true
findings
