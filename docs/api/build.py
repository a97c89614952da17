"""Builds the API reference from the docstrings, into site/."""

import warnings
from pathlib import Path

import pdoc

import normkit
from normkit import reports

HERE = Path(__file__).parent
AS_PUBLIC = {getattr(reports, name): type(name, (), {"__module__": reports.__name__}) for name in reports.__all__}


def format_signature(signature, colon):
    """Results go by their public names. `**keywords` loses its annotation, which Python 3.11 prints illegibly."""
    parameters = [
        p.replace(annotation=p.empty) if p.kind is p.VAR_KEYWORD else p for p in signature.parameters.values()
    ]
    result = AS_PUBLIC.get(signature.return_annotation, signature.return_annotation)
    return pdoc.render_helpers.format_signature(
        signature.replace(parameters=parameters, return_annotation=result), colon
    )


# pdoc looks in the module's dictionary, which lacks the tools that are imported on first use.
vars(normkit).update({name: getattr(normkit, name) for name in normkit.__all__})

warnings.simplefilter("error", UserWarning)
pdoc.render.env.filters["format_signature"] = format_signature
pdoc.render.configure(docformat="google", show_source=False, template_directory=HERE)
pdoc.pdoc("normkit", "normkit.reports", output_directory=HERE.parents[1] / "site")
