#!/bin/sh
# Asks who this guest is, twice a second for ever. Each line of /run/polls is a verdict and the seconds taken.
own=$(cat /sys/class/dmi/id/product_uuid)
while :; do
    if ! seconds=$(curl -fsS --max-time 120 -o /run/polled -w '%{time_total}' \
        http://169.254.169.254/openstack/latest/meta_data.json 2>/run/poll-error); then
        echo "failed $seconds $(cat /run/poll-error)"
    elif grep -q "\"uuid\": \"$own\"" /run/polled; then
        echo "own $seconds"
    else
        echo "foreign $seconds"
    fi >>/run/polls
    sleep 0.5
done
