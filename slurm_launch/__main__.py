"""The start of a process that is ours alone."""

import gc


def start() -> None:
    gc.set_threshold(50000)  # Before the imports, which make many objects and no garbage.
    from slurm_launch.cli import program

    program()


if __name__ == "__main__":
    start()
