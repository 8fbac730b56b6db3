# shellcheck shell=bash
# What the scripts in this folder share. Source it; it sets `top` to the root of the checkout.

top=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# shellcheck disable=SC2034 # read by the scripts that source this
build_packages=(
    gcc libc6-dev meson ninja-build pkg-config ca-certificates
    libmicrohttpd-dev libcurl4-openssl-dev libssl-dev liblmdb-dev libzstd-dev
    libjansson-dev libyaml-dev libcrypt-dev zlib1g-dev libarchive-dev libexpat1-dev libcjose-dev
    libbz2-dev liblz4-dev liblzma-dev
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

debian_mirror() {
    # shellcheck disable=SC2016 # apt expands it
    apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sed -n 1p
}

# unpack_packages FOLDER RELEASE PROBE PACKAGE...
# Puts the programs of another Debian release's packages in FOLDER/bin, unless FOLDER exists. It
# suits Go programs, which need little but the C library. PROBE is a command line that shows that
# they run. The packages come from the mirror that apt is set up for, or from $DEBIAN_MIRROR.
unpack_packages() (
    target=$top/$1 release=$2 probe=$3
    keyring=/usr/share/keyrings/debian-archive-keyring.gpg
    shift 3
    [[ ! -d $target ]] || return 0

    mirror=${DEBIAN_MIRROR:-$(debian_mirror)}
    [[ $mirror ]] || die "apt knows no Debian mirror; run apt-get update, or set DEBIAN_MIRROR"
    [[ -e $keyring ]] || die "$keyring is missing; install debian-archive-keyring"
    say "unpacking $* from Debian $release into ${target#"$top"/}"

    # The work is done beside the target, so that one rename publishes a whole folder.
    mkdir -p "${target%/*}"
    work=$(mktemp -d "$target.XXXXXX")
    trap 'rm -rf "$work"' EXIT
    cd "$work" || exit
    mkdir -p lists/partial release/bin
    touch status
    echo "deb [signed-by=$keyring] $mirror $release main" >sources.list

    # With a state of its own, apt leaves the machine's lists and packages alone.
    apt=(apt-get -qq -o Dir::Etc::SourceList="$work/sources.list" -o Dir::Etc::SourceParts=-
        -o Dir::State="$work" -o Dir::State::status="$work/status" -o Dir::Cache="$work"
        -o APT::Sandbox::User="$(id -un)" -o Acquire::Retries=3)
    "${apt[@]}" update --error-on=any
    "${apt[@]}" download "$@"
    for package in *.deb; do
        dpkg-deb --extract "$package" files
    done
    find files -type f -executable \( -path '*bin/*' -o -path '*/cli-plugins/*' \) \
        -exec mv -t release/bin {} +
    sh -c "release/bin/$probe" >&2 ||
        die "the ${probe%% *} of Debian $release does not run on this system"
    mv -T release "$target"
)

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
