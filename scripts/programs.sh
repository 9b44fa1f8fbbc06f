# shellcheck shell=bash
# Installs the programs that the tests need, where they are missing, and puts them on the PATH. Source it from the
# repository's root. They come from apt, but for Open MPI where there is a micromamba. Set CHROMIUM to use a browser
# that is somewhere else.

export PATH=$PWD/.venvs/mpi/bin:$PATH:$PWD/.venvs/promtool/usr/bin

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

update_apt() {
    [ -n "${apt_is_updated:-}" ] || { as_root apt-get update -qq && apt_is_updated=1; }
}

from_apt() {
    update_apt && as_root apt-get install -qq --yes --no-install-recommends "$@" > /dev/null
}

# unpack_from_apt PACKAGE FOLDER. Installing a package may start its server, and only a program of it is wanted.
unpack_from_apt() {
    update_apt && mkdir -p "$2" &&
        (cd "$2" && apt-get download -qq "$1" 2> /dev/null && dpkg --extract "$1"_*.deb . && rm "$1"_*.deb)
}

# from_conda PACKAGE FOLDER
from_conda() {
    command -v micromamba > /dev/null && micromamba create --quiet --yes --prefix "$PWD/$2" --channel conda-forge "$1"
}

lacks() {
    echo "the tests need $1; install $2, and put it on the PATH" >&2
    return 1
}

# The tests of many nodes run under a real mpirun. Open MPI 5 refuses to keep to loopback, so they want 4.
[[ $(mpirun --version 2> /dev/null) == *") 4."* ]] || from_conda openmpi=4 .venvs/mpi ||
    command -v mpirun > /dev/null || from_apt openmpi-bin || lacks mpirun "Open MPI 4"
hash -r

# Prometheus's own parser checks that feed. Older releases of Debian have it in the server's package.
command -v promtool > /dev/null || unpack_from_apt promtool .venvs/promtool ||
    unpack_from_apt prometheus .venvs/promtool || lacks promtool Prometheus

# The tests of many hosts make them of network namespaces.
PATH=$PATH:/usr/sbin:/sbin
command -v ip > /dev/null || from_apt iproute2 || lacks ip iproute2
command -v unshare > /dev/null || from_apt util-linux || lacks unshare util-linux

# The manual's recipes run on a real Slurm, which the tests start in those namespaces. Installing it would start its daemons.
[ -e .venvs/slurm/whole ] || {
    from_apt libhwloc15 liblua5.1-0 liblz4-1 libnuma1 libdbus-1-3 libreadline8 &&
        unpack_from_apt slurm-wlm-basic-plugins .venvs/slurm && unpack_from_apt slurm-client .venvs/slurm &&
        unpack_from_apt slurmctld .venvs/slurm && unpack_from_apt slurmd .venvs/slurm && touch .venvs/slurm/whole
} || echo "could not unpack Debian's Slurm into .venvs/slurm, so its tests are skipped" >&2

# The dashboard's tests drive a real browser.
[ -n "${CHROMIUM:-}" ] || command -v chromium chromium-browser google-chrome > /dev/null ||
    from_apt chromium fonts-liberation || lacks chromium Chromium
