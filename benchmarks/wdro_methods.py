"""Time and tightness of ``certify`` by method, for a plain net on Colorado."""

from _common import parser, report

from skfairdro._cli.wdro import METHODS, summarise, tightness

args = parser(__doc__).parse_args()
table = summarise(tightness("acs", 0, METHODS, module="mlp", training=None), ["method"])
report(args.output, "wdro_methods", table.drop(columns="accuracy"), ".2f")
