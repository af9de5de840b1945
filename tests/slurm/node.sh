#!/usr/bin/env bash
# Runs a command beside a Slurm cluster of one node: tests/slurm/node.sh sinfo
#
# The cluster has namespaces of its own. Its network has only loopback, since srun listens on every
# address, and the kernel ends all its processes when the command ends. The node confines nothing,
# with neither cgroups nor affinity, so only trimtab keeps a job within its allocation.
set -euo pipefail
PATH=$PATH:/usr/sbin

if [[ ${1:-} != --inside ]]; then
    isolated=(unshare --net --uts --pid --mount-proc --fork --kill-child)
    if ((EUID != 0)) || ! "${isolated[@]}" true; then
        echo "The tests of Slurm need root, and in a container CAP_SYS_ADMIN and CAP_NET_ADMIN." >&2
        exit 1
    fi
    folder=$(mktemp -d)
    trap 'rm -rf "$folder"' EXIT
    "${isolated[@]}" "$0" --inside "$folder" "$@"
    exit
fi
folder=$2
shift 2

# Nothing may lead to a real cluster, if this is run on one.
unset "${!SLURM@}" "${!SBATCH_@}" "${!SALLOC_@}" "${!SRUN_@}"
export SLURM_CONF=$folder/slurm.conf TRIMTAB_TEST_SLURM=1
hostname localhost
ip link set lo up
# Slurm resolves names with AI_ADDRCONFIG, for which 127.0.0.1 alone does not count as IPv4.
ip address add 127.0.0.2/8 dev lo

mkdir "$folder/state" "$folder/spool"
cat >"$SLURM_CONF" <<EOF
ClusterName=trimtab
SlurmUser=root
SlurmctldHost=localhost(127.0.0.1)
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
AuthInfo=socket=$folder/munge.socket
MailProg=/bin/true
MpiDefault=none
MessageTimeout=60

ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=1024
SchedulerParameters=sched_interval=1,batch_sched_delay=0

# The node is taken at its word, whatever the machine has.
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=8 RealMemory=32768 Gres=gpu:2
PartitionName=gpu Nodes=localhost Default=YES
EOF
# Slurm only needs a device file for each card. The emulator supplies the cards themselves.
ln -s /dev/null "$folder/gpu0"
ln -s /dev/zero "$folder/gpu1"
echo "Name=gpu File=$folder/gpu[0-1]" >"$folder/gres.conf"

await() {
    until "$@" >/dev/null 2>&1; do
        if ((SECONDS > 120)); then
            tail -n 20 "$folder"/*.log >&2
            echo "Slurm did not start." >&2
            exit 1
        fi
        sleep 0.1
    done
}
is_idle() { [[ $(sinfo --noheader --format %t) == idle ]]; }

mungekey --create --keyfile "$folder/munge.key"
munged --foreground --force --socket "$folder/munge.socket" --key-file "$folder/munge.key" \
    --pid-file "$folder/munge.pid" --seed-file "$folder/munge.seed" &>"$folder/munged.log" &
await munge --no-input --socket "$folder/munge.socket"
slurmctld -D &>"$folder/slurmctld.log" &
await sinfo
slurmd -D &>"$folder/slurmd.log" &
await is_idle

# The shell stays, as the namespace's first process, to reap orphans.
"$@" || exit
