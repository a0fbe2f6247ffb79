# Sourced by the scripts beside it: installs what they need, and skips what is there already.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# The scripts need the system's Python and its packages, since python3-bpfcc exists only for that.
suits_the_scripts() {
  [[ $1/bin/python -ef /usr/bin/python3 ]] && grep -qx 'include-system-site-packages = true' "$1/pyvenv.cfg"
}

# A .venv of any other kind is the user's own, and is left as it is. The scripts then make their own.
VENV=${GILSCOPE_VENV:-$PWD/.venv}
if [[ -z ${GILSCOPE_VENV:-} && -e .venv ]] && ! suits_the_scripts .venv; then
  VENV=$PWD/.venv-scripts
fi

as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

need_packages() {
  if ! command -v apt-get >/dev/null; then
    echo "No apt-get here. Going on as if your system's counterparts of these were installed: $*" >&2
    return
  fi
  local package missing=()
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  echo "Installing ${missing[*]}" >&2
  # One unreachable third-party source fails the update. The install says whether that mattered.
  as_root apt-get update -qq >&2 || true
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >&2
}

need_bcc() {
  need_packages python3-bpfcc "linux-headers-$(dpkg --print-architecture 2>/dev/null)"
}

# need_venv [EXTRA]: this checkout, installed editable, with probes as new as their source.
need_venv() {
  need_packages python3 python3-venv
  if [[ -e $VENV/pyvenv.cfg ]] && ! suits_the_scripts "$VENV"; then
    echo "These scripts need /usr/bin/python3 and its packages, which $VENV doesn't have." >&2
    echo "Remove it, or set GILSCOPE_VENV to a new folder." >&2
    exit 2
  fi
  [[ -x $VENV/bin/pip ]] || /usr/bin/python3 -m venv --system-site-packages "$VENV"
  local stamp=$VENV/.installed-${1:-base} wanted object=bpf/gilscope-aarch64.bpf.o stale
  wanted=$(cat pyproject.toml setup.py <(pwd) | sha256sum)
  stale=$(find bpf -name '*.[ch]' -newer $object 2>&1 || true)
  if [[ $(cat "$stamp" 2>/dev/null) != "$wanted" || ($stale && ${1:-} != dev) ]]; then
    echo "Installing gilscope into $VENV" >&2
    "$VENV/bin/pip" install -q --disable-pip-version-check -e ".${1:+[$1]}" >&2
    echo "$wanted" >"$stamp"
  elif [[ $stale ]]; then
    "$VENV/bin/python" bpf/build.py
  fi
  # As pip does for a wheel. Under sudo, Python is told to write none.
  "$VENV/bin/python" -m compileall -q analysis bpf gilscope tracefile tracer
}
