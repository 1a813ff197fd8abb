package main

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"time"
)

func init() {
	// http-get URL [PERIOD] prints the body. PERIOD is the time between TCP keep-alives.
	commands["http-get"] = func(args []string) error {
		if len(args) > 1 {
			period, err := time.ParseDuration(args[1])
			if err != nil {
				return err
			}
			dialer := net.Dialer{KeepAliveConfig: net.KeepAliveConfig{Enable: true, Idle: period, Interval: period}}
			http.DefaultTransport.(*http.Transport).DialContext = dialer.DialContext
		}
		response, err := http.Get(args[0])
		if err == nil {
			_, err = io.Copy(os.Stdout, response.Body)
		}
		return err
	}
	// http-count ADDR answers each request with its number.
	commands["http-count"] = func(args []string) error {
		l, err := net.Listen("tcp", args[0])
		if err == nil {
			err = os.WriteFile("/listening", nil, 0o644)
		}
		for n := 1; err == nil; n++ {
			var conn net.Conn
			if conn, err = l.Accept(); err == nil {
				if _, bad := http.ReadRequest(bufio.NewReader(conn)); bad == nil {
					fmt.Fprint(conn, "HTTP/1.0 200 OK\r\n\r\n", n)
				}
				conn.Close()
			}
		}
		return err
	}
	// tcp-read ADDR prints what a connection brings. It sends nothing, not even keep-alives.
	commands["tcp-read"] = func(args []string) error {
		conn, err := (&net.Dialer{KeepAlive: -1}).Dial("tcp", args[0])
		if err == nil {
			_, err = io.Copy(os.Stdout, struct{ io.Reader }{conn})
		}
		return err
	}
	// tcp-echo ADDR sends back what a connection brings.
	commands["tcp-echo"] = func(args []string) error {
		conn, err := net.Dial("tcp", args[0])
		if err == nil {
			_, err = io.Copy(conn, conn)
		}
		return err
	}
	// host-snapshot asks the host for a snapshot, and prints the answer.
	commands["host-snapshot"] = func([]string) error {
		conn, err := net.Dial("unix", "/run/torpor/host.sock")
		if err == nil {
			fmt.Fprint(conn, "POST /v1/snapshot HTTP/1.0\r\nContent-Length: 0\r\n\r\n")
			_, err = io.Copy(os.Stdout, conn)
		}
		return err
	}
}
