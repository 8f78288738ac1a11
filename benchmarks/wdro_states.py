"""A model of Colorado in other states, beside its worst case at their distance."""

from _common import parser, report

from skfairdro.benchmark._wdro_shift import plot_shift, read_states, state_shift

args = parser(__doc__).parse_args()
if args.data is None:
    raise SystemExit("This benchmark reads the national table: pass its folder as --data.")
table, curve = state_shift(read_states(args.data / "acs_income_2018_us_sample.parquet", None))
report(args.output, "wdro_states", table, [".3f"] * 7 + [".1e"])
plot_shift(table, curve).savefig(args.output / "wdro_states.png", dpi=100)
