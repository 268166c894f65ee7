#!/bin/sh
# Runs a two-process tool: once as the server, then as its client.
set -eu

"$@" &
server=$!
# The network namespace is private, so any listening socket is the server's.
until cat /proc/net/tcp* | grep -q ':0000 0A '; do
    kill -0 "$server"
    sleep 0.02
done
"$@" 127.0.0.1
wait "$server"
