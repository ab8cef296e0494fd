"""Static analyses of the IR: symmetry proofs, counterexample searches and lints."""

from mpcompile.analysis.driver import (
    AnalysisResult,
    SuppressedError,
    SymmetryProperty,
    analyze_program,
    collect_diagnostics,
)

__all__ = ["AnalysisResult", "SuppressedError", "SymmetryProperty", "analyze_program", "collect_diagnostics"]
