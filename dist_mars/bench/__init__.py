"""The benchmarks behind `dist-mars bench NAME`. Each module NAME has a `main(argv)`."""
