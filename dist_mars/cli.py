"""The `dist-mars` command: dispatches to the trainer, the export and the benchmarks."""

import importlib
import sys

from dist_mars import __version__

BENCHMARKS = {
    "step": "time one optimizer step against AdamW and timm",
    "matrices": "time the matrix types against torch's Muon, and show each rank's share",
    "iteration": "time whole training iterations in each way of sharding",
    "cosine": "compare compressed and 8-bit steps with exact ones, on a pretrained model",
    "diloco": "compare DDP, compression and torchft's DiLoCo on a slow link",
    "scale": "show how state and traffic change with the number of ranks",
    "convergence": "tune each optimizer's rate and beta1, then compare loss over seeds",
    "fine-tuning": "sweep the rate of AdamW and of the recipe on a pretrained model",
    "soak": "kill a run at random moments and check that it ends bit-equal",
}

USAGE = """\
usage: dist-mars train [KEY=VALUE ...]   train a language model under torchrun
       dist-mars export RUN OUT          write a run's model to a folder
       dist-mars bench NAME [ARG ...]    run a benchmark
       dist-mars --version

benchmarks:
{}

With --help, each command lists its options, such as train's --multirun and --config-dir.""".format(
    "\n".join(f"  {name:<12} {purpose}" for name, purpose in BENCHMARKS.items())
)


def main(argv: list[str] | None = None) -> None:
    # Commands are imported only when run: each has its own heavy dependencies.
    match sys.argv[1:] if argv is None else argv:
        case ["train", *overrides]:
            from dist_mars.train.launch import launch

            sys.exit(launch(overrides))
        case ["export", *args]:
            from dist_mars.train.checkpoints import export

            sys.exit(export.main(args))
        case ["bench", name, *args] if name in BENCHMARKS:
            importlib.import_module(f"dist_mars.bench.{name.replace('-', '_')}").main(args)
        case ["--version"]:
            print(f"dist-mars {__version__}")
        case ["-h" | "--help"] | ["bench", "-h" | "--help"]:
            print(USAGE)
        case words:
            cause = f"unknown command: {' '.join(words)}" if words else "no command given"
            print(f"error: {cause}\n\n{USAGE}", file=sys.stderr)
            sys.exit(2)


if __name__ == "__main__":
    main()
