"""`robust-attention bench operator`, at shapes of your own.

python benchmarks/rpc_operator.py [--shape 256 3 197 64]
"""

import argparse

from robust_attention.console import quieten_libraries
from robust_attention.diagnostics.bench import setting_here
from robust_attention.diagnostics.operators import Case, rpc_at, task_cases
from robust_attention.diagnostics.showing import comparison_table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", type=int, nargs=4, action="append", metavar=("B", "H", "N", "D"))
    shapes = parser.parse_args().shape or ()
    quieten_libraries()
    with setting_here() as (_, setting):
        for case in [Case(*shape) for shape in shapes] or task_cases(setting).values():
            for comparison in rpc_at(case, "operator", setting):
                print(comparison_table(comparison.as_data()), end="\n\n")


if __name__ == "__main__":
    main()
