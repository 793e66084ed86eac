#!/usr/bin/env bash
# Runs a command on two machines that are network namespaces of this one, as mpirun does on a cluster:
# it starts its daemons through a remote shell, and the replicas talk over TCP.
#
#   network.sh RATE COMMAND...
#
# RATE limits each link, as in 1gbit. If a file named `cut` appears, the second machine's link goes
# down. It needs the right to make namespaces, and leaves the machine's own network alone.
set -euo pipefail
PATH=$PATH:/usr/sbin

case $1 in
  --on)  # The remote shell.
    exec ip netns exec "$2" unshare --uts sh -c "hostname host${2##*.}; ${*:3}" ;;
  --inside) shift ;;
  *) exec unshare --map-root-user --net --mount --pid --fork --kill-child --mount-proc "$0" --inside "$@" ;;
esac

mount -t tmpfs none /run
ip link set lo up
# mpirun ends only once TCP has given up on a lost machine, by default after a quarter of an hour.
echo 3 >/proc/sys/net/ipv4/tcp_retries2
ip link add switch type bridge
ip address add 10.0.0.254/24 dev switch
ip link set switch up
for number in 1 2; do
  host=10.0.0.$number
  ip netns add $host
  ip link add port$number type veth peer name eth0 netns $host
  ip link set port$number master switch up
  ip -n $host address add $host/24 dev eth0
  ip -n $host link set lo up
  ip -n $host link set eth0 up
  tc -n $host qdisc add dev eth0 root tbf rate "$1" burst 1mb latency 50ms
done

(until [ -e cut ]; do sleep 0.1; done; ip link set port2 down) &
mpirun --allow-run-as-root --mca plm_rsh_agent "$(realpath "$0") --on" --mca plm_rsh_no_tree_spawn 1 \
  --host 10.0.0.1,10.0.0.2 --map-by ppr:1:node --bind-to none \
  -x PATH ${PYTHONPATH:+-x PYTHONPATH} ${ONNXGRAD_TIMEOUT:+-x ONNXGRAD_TIMEOUT} "${@:2}"
