# shellcheck shell=bash
# Sourced by the scripts in this directory. They all run from the root of the checkout.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
ROOT=$PWD
PYTHON=$(command -v "${PYTHON:-python3}" || echo "${PYTHON:-python3}")
AARCH64_TARGET=aarch64-unknown-linux-gnu

temporary_directory=$(mktemp -d)
background_pid=

clean_up() {
    [ -z "$background_pid" ] || kill -- "-$background_pid" 2>/dev/null || true
    rm -rf "$temporary_directory"
}
trap clean_up EXIT

print_step() { printf '\n== %s (at %d s)\n' "$*" "$SECONDS" >&2; }

exit_with_error() {
    echo "error: $*" >&2
    exit 1
}

# Run a command in its own process group, so that clean_up can terminate its children.
start_background_job() {
    set -m
    "$@" </dev/null >"$temporary_directory/background.log" 2>&1 &
    background_pid=$!
    set +m
}

# Print the output of the background job and return its exit status.
wait_for_background_job() {
    local status=0
    wait "$background_pid" || status=$?
    background_pid=
    cat "$temporary_directory/background.log"
    return $status
}

is_supported_python() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 14))'; }

# Install uv in target/uv, unless it is on PATH.
ensure_uv() {
    PATH=$PATH:$ROOT/target/uv/bin
    command -v uv >/dev/null ||
        "$PYTHON" -m pip install --quiet --disable-pip-version-check --root-user-action ignore \
            --upgrade --target "$ROOT/target/uv" "uv>=0.14.1"
}

# Activate the virtual environment in directory $1. If it does not exist, create it, passing the
# other arguments to `uv venv`.
activate_venv() {
    if [ -e "$1/bin/activate" ]; then
        is_supported_python "$1/bin/python" ||
            exit_with_error "$1 does not have Python 3.14 or later; delete that directory"
        ensure_uv
    else
        is_supported_python "$PYTHON" ||
            exit_with_error "$PYTHON is not Python 3.14 or later; set PYTHON to another interpreter"
        ensure_uv
        uv venv --quiet --python "$PYTHON" "$@"
    fi
    # Without this, a second activation would restore the PATH from before the first.
    unset _OLD_VIRTUAL_PATH
    # shellcheck source=/dev/null
    source "$1/bin/activate"
}

# An installed package that satisfies its requirement is not upgraded.
install_packages() { uv pip install --quiet "$@"; }

# Print the absolute path of the most recent file, since dist/ may contain earlier versions.
find_newest() {
    # shellcheck disable=SC2012
    realpath "$(ls -t "$@" | sed -n 1p)"
}

find_native_wheel() { find_newest "$ROOT"/dist/*"$(uname -m)".whl; }

# Install the wheel in the active environment, in editable form: its extension is copied into the
# checkout, and its Python files, which are copies of the checkout's, are replaced by a .pth file.
# `pip install --editable` would compile the kernels a second time.
install_wheel_as_editable() {
    local site_packages
    install_packages --reinstall-package quasisum "$(find_native_wheel)"
    site_packages=$(python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
    # uv installs hard links to its cache, which a later build must not overwrite in place.
    rm -f "$ROOT/python/quasisum/_native.abi3.so"
    cp "$site_packages/quasisum/_native.abi3.so" "$ROOT/python/quasisum/"
    rm -r "$site_packages/quasisum"
    echo "$ROOT/python" >"$site_packages/quasisum.pth"
    echo "quasisum.pth,," >>"$(find_newest "$site_packages"/quasisum-*.dist-info/RECORD)"
}

has_aarch64_standard_library() {
    [ -d "$(rustc --print target-libdir --target $AARCH64_TARGET)" ]
}
