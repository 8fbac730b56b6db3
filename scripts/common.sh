# shellcheck shell=bash
# What the scripts in this folder share. Source it; it sets `top` to the root of the checkout.

top=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# shellcheck disable=SC2034 # read by the scripts that source this
build_packages=(
    gcc libc6-dev meson ninja-build pkg-config ca-certificates
    libmicrohttpd-dev libcurl4-openssl-dev libssl-dev liblmdb-dev libzstd-dev
    libjansson-dev libyaml-dev libcrypt-dev zlib1g-dev
)

say() {
    printf '== %s\n' "$*" >&2
}

die() {
    printf '%s: %s\n' "$0" "$*" >&2
    exit 1
}

as_root() {
    if ((EUID == 0)); then
        "$@"
    else
        command -v sudo >/dev/null || die "this needs root, and sudo is not installed: $*"
        sudo "$@"
    fi
}

has_apt() {
    command -v apt-get >/dev/null && command -v dpkg-query >/dev/null
}

# Prints those of the given Debian packages that nothing installed is or provides.
missing_packages() {
    comm -23 <(printf '%s\n' "$@" | sort -u) <(
        dpkg-query -W -f '${db:Status-Status} ${Package} ${Provides}\n' |
            sed -n 's/^installed //p' | tr -s ', ' '\n' | sort -u
    )
}

# Debian starts and enables a daemon when it installs one. The tests start their own, so for the
# length of the installation a policy forbids the first and a preset the second.
apt_install() (
    rules=()
    trap 'as_root rm -f "${rules[@]}"' EXIT
    add_rule() {
        [[ ! -e $1 ]] || return 0
        rules+=("$1")
        printf '%b' "$2" | as_root install -D /dev/stdin "$1"
    }
    add_rule /usr/sbin/policy-rc.d '#!/bin/sh\nexit 101\n'
    add_rule /run/systemd/system-preset/00-stowage.preset 'disable *\n'

    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends --no-remove "$@" >/dev/null
)

install_packages() {
    local missing
    mapfile -t missing < <(missing_packages "$@")
    ((${#missing[@]})) || return 0
    say "installing ${missing[*]}"
    apt_install "${missing[@]}"
}

# configure FOLDER [MESON OPTION...]
configure() {
    local folder=$top/$1 output
    shift
    if [[ -e $folder/build.ninja ]]; then
        (($# == 0)) || meson configure "$folder" "$@"
    elif ! output=$(meson setup "$folder" "$top" "$@" 2>&1); then
        printf '%s\n' "$output" >&2
        return 1
    fi
}
