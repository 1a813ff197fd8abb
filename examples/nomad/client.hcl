# What a Nomad client needs in order to run sandbox.nomad.hcl.
#
# The host must also run `vmmctl --home /var/lib/torpor serve --idle 0` as a
# service of its own. That keeps the home's keeper out of any task's cgroup,
# where Nomad would kill it with the task, and collects the home's garbage.

client {
  enabled = true

  # Nomad cuts a job's kill_timeout down to this, which is 30s unless it is set.
  max_kill_timeout = "5m"

  meta {
    torpor_home = "/var/lib/torpor"
  }
}

# The VM's process needs /dev/kvm, and confines itself.
plugin "raw_exec" {
  config {
    enabled = true
  }
}
