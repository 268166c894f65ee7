#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
# pair.sh PORT SERVER_PRELOAD CLIENT_PRELOAD COUNT SERVER... CLIENT...
# Runs the first COUNT words as a server and, once it listens on PORT, the rest as its client.
# PORT may be "any" in a private network namespace, where the only listener is the server.
# The preloads give each end its own provider, whereas efa-sim's --provider would force one on both. They may be empty.
set -u
if [ "$1" = any ]; then port='[0-9A-F]+'; else port=$(printf '%04X' "$1"); fi
server=("${@:5:$4}")
client=("${@:5+$4}")

LD_PRELOAD="$LD_PRELOAD:$2" "${server[@]}" &
server_pid=$!
until grep -qsE ":$port [0-9A-F]+:0000 0A " /proc/net/tcp /proc/net/tcp6; do
    if ! kill -0 "$server_pid" 2>/dev/null; then
        echo "the server ended before it listened" >&2
        exit 1
    fi
    sleep 0.01
done
if ! LD_PRELOAD="$LD_PRELOAD:$3" "${client[@]}"; then
    kill "$server_pid" 2>/dev/null
    exit 1
fi
wait "$server_pid"
