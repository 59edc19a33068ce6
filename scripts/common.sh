# shellcheck shell=bash
# What the scripts share. Source it from the repository's root.

scratch=$(mktemp -d)
started=()
trap 'kill "${started[@]}" 2>/dev/null || true; rm -rf "$scratch"' EXIT

# Installs Python packages into an environment under target/, and puts it on the PATH.
use_python_packages() {
    [ -x target/python/bin/pip ] || python3 -m venv target/python
    target/python/bin/pip install --quiet --disable-pip-version-check "$@"
    PATH="$PWD/target/python/bin:$PATH"
}

# Runs a server until the script ends, and waits for a URL of its to answer.
serve() {
    local url=$1
    shift
    "$@" >>"$scratch/servers.log" 2>&1 &
    started+=($!)
    curl --silent --noproxy '*' --output /dev/null --retry 20 --retry-delay 1 --retry-connrefused "$url"
}

expect() {
    if [ "$2" != "$3" ]; then
        echo "FAILED: $1: expected '$2', got '$3'" >&2
        exit 1
    fi
    echo "ok: $1"
}
