"""Clients for Torpor: `torpor.sandbox` on the host, and `torpor.agentmem` for an agent."""
