# Sourced, with a site file as its argument: exports what that file sets. submit.sh and hydra/launcher=slurm both use it.
# An editor on Windows leaves a byte-order mark, and a carriage return in every value.
set -a
eval "$(sed '1s/^\xEF\xBB\xBF//; s/\r$//; s/\r/\n/g' "$1")" >&2
set +a
