"""Any text as LaTeX that prints it."""

import re
import unicodedata

_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi chi psi "
    "omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
)
_MATH = {"±": "pm", "\N{MICRO SIGN}": "mu", "≤": "leq", "≥": "geq", "≠": "neq", "≈": "approx", "∞": "infty"} | {
    unicodedata.lookup(
        f"GREEK {'SMALL' if name.islower() else 'CAPITAL'} LETTER {name.upper().replace('MB', 'M')}"
    ): name
    for name in _GREEK.split()
}
_SPELLINGS = str.maketrans(
    {each: "\\" + each for each in "&%$#_{}"}
    | {each: f"$\\{name}$" for each, name in _MATH.items()}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",  # which, like a star, would be an argument of the line break before it
        "]": "{]}",
        "*": "{*}",
        "\N{MINUS SIGN}": "$-$",
        "\N{EN DASH}": "--",
    }
)


def escaped(text: str) -> str:
    """pdfLaTeX itself knows accented Latin letters. Other scripts stay as they are, for LuaLaTeX and XeLaTeX."""
    text = re.sub(r"^-(?=\d)", "\N{MINUS SIGN}", unicodedata.normalize("NFC", text))
    parts = re.split(r"(?<=-)(?=-)", text)  # which TeX would join into a dash
    return re.sub(r"^T\\_f\b", "$T_f$", "{}".join(part.translate(_SPELLINGS) for part in parts))
