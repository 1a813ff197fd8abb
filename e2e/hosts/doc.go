// Package hosts tests several homes that share a remote, with the probe guest and the built
// programs. With the tag cluster the remote is SeaweedFS, and otherwise a folder.
package hosts
