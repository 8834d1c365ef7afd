#!/usr/bin/env bash
# Trains one model twice. During the second run a server is killed, and the two files still come out equal.
#
#     examples/watch-a-server-die.sh            builds the command first
#     examples/watch-a-server-die.sh PARAMESH   uses that one
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
if [ $# -eq 0 ]; then
    cargo build --release --manifest-path "$root/Cargo.toml"
    set -- "${CARGO_TARGET_DIR:-$root/target}/release/paramesh"
fi
paramesh=$1
work=$(mktemp -d)
trap 'kill -KILL $(jobs -p) 2>/dev/null || true; wait 2>/dev/null; rm -rf "$work"' EXIT
train=("$paramesh" train "$root/examples/data/adult.csv.gz" --label income --model fm --epochs 10 --batch-size 32)

echo "== Undisturbed, on one embedded server"
"${train[@]}" --workers 2 --output "$work/undisturbed.safetensors" 2>/dev/null

echo "== Again, on three server processes with two copies of everything"
mkfifo "$work/bound"
"$paramesh" scheduler --listen 127.0.0.1:0 --servers 3 --workers 2 --replicas 2 --partitions 24 >"$work/bound" &
PARAMESH_SCHEDULER=$(head -n 1 "$work/bound" | sed -E 's/.*"listen":"([^"]+)".*/\1/')
export PARAMESH_SCHEDULER
for name in steady sturdy doomed; do
    "$paramesh" server --node-id $name >/dev/null &
done
doomed=$!
"${train[@]}" --rank 1 >/dev/null 2>&1 &
"${train[@]}" --rank 0 --output "$work/disturbed.safetensors" 2>/dev/null &
first=$!

until "$paramesh" status | grep -E 'at step [1-9]' >/dev/null; do sleep 0.05; done
"$paramesh" status
echo "== SIGKILL for the server named doomed"
kill -KILL $doomed
wait $doomed 2>/dev/null || true
wait $first
"$paramesh" status

cmp "$work/undisturbed.safetensors" "$work/disturbed.safetensors"
echo "== The two models are equal, byte for byte"
