"""`robust-attention bench operator`, at shapes of your own.

python benchmarks/rpc_operator.py [--shape 256 3 197 64]
"""

import argparse

from robust_attention.console import quieten_libraries
from robust_attention.diagnostics.operators import OperatorShape, rpc_at, task_shapes
from robust_attention.diagnostics.setting import setting_here
from robust_attention.diagnostics.showing import comparison_table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", type=int, nargs=4, action="append", metavar=("B", "H", "N", "D"))
    shapes = parser.parse_args().shape or ()
    quieten_libraries()
    with setting_here() as (_, setting):
        for shape in [OperatorShape(*sizes) for sizes in shapes] or task_shapes(setting).values():
            for comparison in rpc_at(shape, "operator", setting):
                print(comparison_table(comparison.as_data()), end="\n\n")


if __name__ == "__main__":
    main()
