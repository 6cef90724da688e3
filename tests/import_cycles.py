"""An import-linter contract that forbids cycles between modules. `make lint` runs it.

Imports inside functions and under `TYPE_CHECKING` count too. The stock `acyclic_siblings` contract
compares whole sub-packages, and does not see a cycle that passes through an `__init__.py`.
"""

import graphlib

from importlinter import Contract, ContractCheck, output


class NoCycles(Contract):
    def check(self, graph, verbose):
        imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
        try:
            graphlib.TopologicalSorter(imports).prepare()
        except graphlib.CycleError as error:
            return ContractCheck(kept=False, metadata={"cycle": error.args[1]})
        return ContractCheck(kept=True)

    def render_broken_contract(self, check):
        output.print_error(" imports ".join(reversed(check.metadata["cycle"])))
