"""Run one benchmark on an otherwise idle machine, and print its Markdown tables.

    python -m pip install ".[benchmarks]"
    python benchmarks/run.py samplers logit soup --plot speed.png

Every sampler makes two chains of 1,000 draws on two cores, with its default tuning and Python's default start method.
A speed is the minimum bulk or tail ESS of any free variable per second, and is the median over the seeds.
"""

import argparse
import logging
import warnings
from pathlib import Path

import calls
import calls_breadth
import large
import pandas as pd
import report
import samplers
import scale
import startup
from models import BUILDERS, GROUPS, expand_groups


def run_samplers(options):
    runs = pd.read_csv(options.results).to_dict("records") if options.results and options.results.exists() else []
    for model_name in [] if options.report_only else expand_groups(options.models or GROUPS):
        for sampler_name in samplers.select_samplers(model_name, options.samplers, model_name in options.models):
            runs = [run for run in runs if (run["model"], run["sampler"]) != (model_name, sampler_name)]
            runs += samplers.measure_sampler(model_name, sampler_name, options.seeds, options.timeout)
            if options.results:
                pd.DataFrame(runs).to_csv(options.results, index=False)
    report.print_speeds(pd.DataFrame(runs))
    if options.plot:
        report.plot_speeds(pd.DataFrame(runs), options.plot)


def run_calls(options):
    report.print_table(
        "The other calls, in seconds", calls.measure_calls(expand_groups(options.models or calls.MODELS))
    )


def run_breadth(options):
    report.print_table("CPU seconds of each call", calls_breadth.measure_inputs(options.inputs or calls_breadth.INPUTS))


def run_draws(options):
    report.print_table("Pólya-Gamma draws", calls.measure_draws())


def run_startup(options):
    report.print_table("The first call in a new process, on pima", startup.measure_first_calls())


def run_scale(options):
    report.print_table("Scale", scale.measure_sizes(options.rows))


def run_large(options):
    for name in options.parts or large.PARTS:
        report.print_table(*large.measure_part(name, options.fraction, options.baseline))


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)

    def add_command(name, function, description, takes_models=False):
        command = commands.add_parser(name, help=description, description=description)
        command.set_defaults(function=function)
        if takes_models:
            command.add_argument(
                "models",
                nargs="*",
                choices=[*GROUPS, *BUILDERS],
                metavar="MODEL",
                help=f"models, or the groups {', '.join(GROUPS)}",
            )
        return command

    command = add_command("samplers", run_samplers, "pg.sample and the step beside nutpie", takes_models=True)
    command.add_argument("--samplers", nargs="+", choices=samplers.SAMPLERS, default=samplers.DEFAULT_SAMPLERS)
    command.add_argument("--seeds", type=int, default=3, help="runs for each model and sampler")
    command.add_argument("--timeout", type=float, default=30, help="seconds after which no further seed starts")
    command.add_argument("--results", type=Path, help="a CSV file of runs to update; the report covers all of it")
    command.add_argument("--report-only", action="store_true", help="run nothing, and report on --results")
    command.add_argument("--plot", type=Path, help="where to save the plot")
    add_command("calls", run_calls, "explain, diagnose and the fits", takes_models=True)
    command = add_command("breadth", run_breadth, "every call on simulated inputs of awkward shapes, at two sizes")
    command.add_argument("inputs", nargs="*", choices=calls_breadth.INPUTS, help="by default, all")
    add_command("draws", run_draws, "draw_polya_gamma beside polyagamma")
    add_command("startup", run_startup, "the first call in a process, with empty and with full compile caches")
    command = add_command("scale", run_scale, "time and memory on simulated data")
    command.add_argument("--rows", nargs="+", type=int, default=[100_000, 1_000_000])
    command = add_command("large", run_large, "tall, crossed and distributed data, each beside its peer")
    command.add_argument("parts", nargs="*", choices=large.PARTS, metavar="PART", help=", ".join(large.PARTS))
    command.add_argument("--fraction", type=float, default=1.0, help="of each part's number of rows")
    command.add_argument("--baseline", type=Path, help="a checkout of release 0.1.0, to run on the crossed model too")
    return parser.parse_args()


if __name__ == "__main__":
    arguments = parse_arguments()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    arguments.function(arguments)
