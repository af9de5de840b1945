#!/usr/bin/env bash
# Installs Debian's or Ubuntu's Slurm, if it is missing, and leaves none of its services on.
set -euo pipefail
PATH=$PATH:/usr/sbin

packages=() services=()
for pair in slurmctld:slurmctld slurmd:slurmd munged:munge sbatch:slurm-client ip:iproute2; do
    if ! command -v "${pair%:*}" >/dev/null; then
        packages+=("${pair#*:}")
        [[ ${pair%:*} != *d ]] || services+=("${pair#*:}")
    fi
done
((${#packages[@]})) || exit 0
if ((EUID != 0)) || ! command -v apt-get >/dev/null; then
    echo "Install these first, or run this as root where there is apt-get: ${packages[*]}" >&2
    exit 1
fi

export DEBIAN_FRONTEND=noninteractive
apt-get -qq update
apt-get -qq install -y --no-install-recommends "${packages[@]}" >/dev/null
# Only those that were not there before. The tests start daemons of their own.
for service in "${services[@]}"; do
    invoke-rc.d --quiet "$service" stop
    update-rc.d "$service" disable
done
