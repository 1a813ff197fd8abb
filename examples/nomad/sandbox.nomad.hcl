# One sandbox that follows its job from client to client:
#
#   nomad var put nomad/jobs/sandbox AWS_REGION=... AWS_ACCESS_KEY_ID=... AWS_SECRET_ACCESS_KEY=...
#   nomad job run -var name=agent-7 -var remote=s3://agents/prod sandbox.nomad.hcl
#
# A job's name cannot be a variable, so give each sandbox's job its own.

variable "name" {
  description = "The sandbox. It is created if the remote has none of this name."
  type        = string
}

variable "remote" {
  description = "Where it sleeps: s3://BUCKET/PREFIX."
  type        = string
}

variable "template" {
  description = "What a new sandbox is made from. Any client that may create it needs this template."
  type        = string
  default     = "base"
}

variable "command" {
  description = "What the sandbox starts when it is new, and after a crash."
  type        = list(string)
  default     = []
}

variable "memory" {
  description = "MiB to reserve: the guest's RAM, and 256 for the upload's buffers."
  type        = number
  default     = 768
}

variable "vmmctl" {
  type    = string
  default = "/usr/local/bin/vmmctl"
}

job "sandbox" {
  group "sandbox" {
    # A drain starts the replacement while the old task is still suspending. It
    # waits for the lease, so it needs no ordering from Nomad.
    task "vm" {
      driver = "raw_exec"

      config {
        command = var.vmmctl
        args    = concat(["supervise", var.name, var.remote, "--template", var.template, "--"], var.command)
      }

      # The home outlives the task, so that the client's sandboxes share their
      # templates' pages.
      env {
        VMMCTL_HOME = "${meta.torpor_home}"
      }

      # The job's Nomad variable holds the remote's settings and secrets.
      template {
        destination = "secrets/remote.env"
        env         = true
        data        = <<-END
          {{- with nomadVar (printf "nomad/jobs/%s" (env "NOMAD_JOB_ID")) }}{{ range .Tuples }}
          {{ .K }}={{ .V | toJSON }}
          {{- end }}{{ end }}
        END
      }

      # SIGTERM suspends the sandbox to the remote. What is not uploaded within
      # the timeout stays on this client; client.hcl allows one this long.
      kill_signal  = "SIGTERM"
      kill_timeout = "5m"

      resources {
        cpu    = 500
        memory = var.memory
      }
    }

    constraint {
      attribute = "${meta.torpor_home}"
      operator  = "is_set"
    }
  }
}
