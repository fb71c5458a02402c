from graphopt.runtimes.stepper import Stepper as Stepper, key as key, prepared as prepared  # noqa: I001
