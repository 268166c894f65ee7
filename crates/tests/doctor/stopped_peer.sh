#!/bin/sh
# SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
# stopped_peer.sh DOCTOR
# Runs libfabric's ping-pong, stops the client once messages flow, and prints the doctor's report on the server.
set -eu
doctor=$1
set -- fi_pingpong -p efa -e rdm -S 64 -I 1000000000

"$@" >&2 &
server=$!
until grep -qs ':0000 0A ' /proc/net/tcp /proc/net/tcp6; do sleep 0.05; done
"$@" 127.0.0.1 >&2 &
client=$!
trap 'kill -KILL $server $client' EXIT

until "$doctor" inspect --interval=0.1 --timeout=0.1 "$server" | grep -q '64 bytes from QP'; do kill -0 "$server"; done
kill -STOP "$client"
until grep -q '^State:.T' "/proc/$client/status"; do sleep 0.01; done
# A server that gets no processor stands still too, but is not seen to poll.
until report=$("$doctor" inspect --json --interval=0.2 --timeout=0.6 "$server"); echo "$report" | grep -q '"polling"'; do
    kill -0 "$server"
done
echo "$report"
