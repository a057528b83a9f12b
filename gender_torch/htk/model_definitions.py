"""HTK's text model definitions, for one stream of Gaussian mixtures."""

import math
import re
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from gender_torch import files
from gender_torch.errors import InputError
from gender_torch.files import Location
from gender_torch.hmm import HMM, GaussianMixture
from gender_torch.htk.parameter_files import BASE_KINDS
from gender_torch.htk.text_files import read_text

MAX_PARAMETER_COUNT = 1 << 24  # in one definition, after its mixtures are padded to the same size


class _Component(NamedTuple):
    weight: float
    mean: Tensor  # (dim,)
    covariance: Tensor  # (dim,) or (dim, dim)


class _Definition(NamedTuple):
    states: list[list[_Component]]  # the emitting states
    transitions: Tensor  # (state_count + 2, state_count + 2), with the entry and exit states


class _DefinitionParser:
    """A recursive-descent parser of the HTK Book's grammar. Macros, such as `~v "floor"`, are expanded."""

    def __init__(self, text: str) -> None:
        self.tokens = deque(re.findall(r'<[^<>]*>|~\w|"[^"]*"|[^\s<"~]+', text))
        self.macros: dict[tuple[str, str], Any] = {}
        self.definitions: dict[str, _Definition] = {}
        self.parameter_kind = ""
        self.macro_parsers = {
            "~s": self.parse_state,
            "~m": self.parse_gaussian,
            **dict.fromkeys(["~u", "~v", "~i", "~t"], self.parse_array),
        }
        while self.parse_options():
            macro_type = self.tokens.popleft() if self.tokens[0].startswith("~") else "~h"
            if macro_type == "~h":
                name = "" if self.tokens[0].upper() == "<BEGINHMM>" else self.parse_name()
                self.definitions[name] = self.parse_definition()
            elif macro_type in self.macro_parsers:
                name = self.parse_name()
                self.macros[macro_type, name] = self.macro_parsers[macro_type]()
            elif macro_type != "~o":
                raise ValueError(f"{macro_type} macros are not supported")

    def accept_keyword(self, keyword: str) -> bool:
        return bool(self.tokens and self.tokens[0].upper() == keyword and self.tokens.popleft())

    def expect_keyword(self, keyword: str) -> None:
        if not self.accept_keyword(keyword):
            raise ValueError(f"expected {keyword}, found {self.tokens[0][:30]!r}; only text definitions can be read")

    def parse_floats(self, count: int) -> list[float]:
        return [float(self.tokens.popleft()) for _ in range(count)]

    def parse_integer(self) -> int:
        return int(self.tokens.popleft())

    def parse_name(self) -> str:
        return self.tokens.popleft().strip('"')

    def parse_options(self) -> bool:
        """Consume the global options. Return whether any token follows them."""
        while self.tokens:
            keyword = self.tokens[0].upper().strip("<>")
            if keyword.split("_")[0] in BASE_KINDS:
                self.parameter_kind = keyword
            elif keyword not in ("STREAMINFO", "VECSIZE", "NULLD", "DIAGC", "FULLC"):
                return True
            self.tokens.popleft()
            if keyword == "STREAMINFO" and self.parse_integer() != 1:
                raise ValueError("several streams are not supported")
            if keyword in ("STREAMINFO", "VECSIZE"):
                self.parse_integer()
        return False

    def parse_macro_or_value(self, *macro_types: str) -> Any:
        if self.tokens[0] not in macro_types:
            return self.macro_parsers[macro_types[0]]()
        macro_type, name = self.tokens.popleft(), self.parse_name()
        if (macro_type, name) not in self.macros:
            raise ValueError(f"the macro {macro_type} {name[:30]!r} is not defined")
        return self.macros[macro_type, name]

    def parse_array(self) -> Tensor:
        keyword = self.tokens.popleft().upper()
        if keyword not in ("<MEAN>", "<VARIANCE>", "<INVCOVAR>", "<TRANSP>"):
            raise ValueError(f"{keyword[:30]!r} is not supported")
        size = self.parse_integer()
        value_count = {"<INVCOVAR>": size * (size + 1) // 2, "<TRANSP>": size * size}.get(keyword, size)
        values = torch.tensor(self.parse_floats(value_count), dtype=torch.float64)
        if not values.isfinite().all():
            raise ValueError(f"a {keyword} contains NaN or infinity")
        if keyword == "<VARIANCE>" and (values <= 0).any():
            raise ValueError(f"variances must be positive, got {float(values.min()):g}")
        if keyword == "<INVCOVAR>":
            precision, (rows, columns) = values.new_empty(size, size), torch.triu_indices(size, size)
            precision[rows, columns] = precision[columns, rows] = values
            if torch.linalg.cholesky_ex(precision).info:
                raise ValueError("an <INVCOVAR> is not positive definite")
            return precision.inverse()
        return values.view(size, size) if keyword == "<TRANSP>" else values

    def parse_gaussian(self) -> tuple[Tensor, Tensor]:
        mean, covariance = self.parse_macro_or_value("~u"), self.parse_macro_or_value("~v", "~i")
        if self.accept_keyword("<GCONST>"):
            self.parse_floats(1)
        return mean, covariance

    def parse_state(self) -> list[_Component]:
        if self.accept_keyword("<NUMMIXES>"):
            self.parse_integer()
        components = []
        while self.accept_keyword("<MIXTURE>"):
            _, weight = self.parse_floats(2)
            if not 0 <= weight < math.inf:
                raise ValueError(f"mixture weights must be finite and non-negative, got {weight:g}")
            components.append(_Component(weight, *self.parse_macro_or_value("~m")))
        return components or [_Component(1.0, *self.parse_macro_or_value("~m"))]

    def parse_definition(self) -> _Definition:
        self.expect_keyword("<BEGINHMM>")
        self.parse_options()
        self.expect_keyword("<NUMSTATES>")
        state_count, states = self.parse_integer(), {}
        self.parse_options()
        while self.accept_keyword("<STATE>"):
            state_number = self.parse_integer()
            states[state_number] = self.parse_macro_or_value("~s")
        transitions = self.parse_macro_or_value("~t")
        self.expect_keyword("<ENDHMM>")
        if transitions.shape != (state_count, state_count):
            raise ValueError(f"<NUMSTATES> is {state_count}, but <TRANSP> has shape {tuple(transitions.shape)}")
        if state_count < 3:
            raise ValueError(f"<NUMSTATES> must be at least 3, got {state_count}")
        if missing_numbers := set(range(2, state_count)) - states.keys():
            raise ValueError(f"state {min(missing_numbers)} is not defined")
        return _Definition([states[state_number] for state_number in range(2, state_count)], transitions)


def _pad_mixture(components: list[_Component], component_count: int) -> list[_Component]:
    """Repeat the last component up to `component_count`, dividing its weight among the copies."""
    *leading, last = components
    copy_count = component_count - len(leading)
    return leading + [last._replace(weight=last.weight / copy_count)] * copy_count


def _build_mixture(states: list[list[_Component]]) -> GaussianMixture:
    components = [component for state in states for component in state]
    is_full = any(component.covariance.dim() == 2 for component in components)
    mixture_size, dim = max(map(len, states)), len(components[0].mean)
    if any(mean.shape != (dim,) or len(covariance) != dim for _, mean, covariance in components):
        raise ValueError("the means and variances differ in size")
    if len(states) * mixture_size * dim ** (1 + is_full) > MAX_PARAMETER_COUNT:
        raise ValueError(f"exceeds the limit of {MAX_PARAMETER_COUNT} parameters")
    padded = [component for state in states for component in _pad_mixture(state, mixture_size)]
    weights, means, covariances = zip(*padded, strict=True)
    if is_full:
        covariances = tuple(covariance.diag() if covariance.dim() == 1 else covariance for covariance in covariances)
    mixture = GaussianMixture(len(states), mixture_size, dim, "full" if is_full else "diagonal")
    mixture.logits.copy_(torch.tensor(weights).clamp(min=1e-30).log().view(-1, mixture_size))
    mixture.means.copy_(torch.stack(means).view_as(mixture.means))
    mixture.covariances = torch.stack(covariances).unflatten(0, (-1, mixture_size))
    return mixture


@torch.no_grad()
def _build_hmm(definition: _Definition) -> HMM:
    transitions = definition.transitions.clone()
    if (transitions < 0).any():
        raise ValueError(f"transition probabilities must be non-negative, got {float(transitions.min()):g}")
    transitions[0, -1] = 0  # the tee transition emits no frame
    if dead_end_indices := (transitions[:-1, 1:].sum(1) == 0).nonzero().flatten().tolist():
        raise ValueError(f"state {dead_end_indices[0] + 1} has no outgoing transition")
    hmm = HMM(_build_mixture(definition.states))
    probabilities = torch.cat([transitions[1:-1, 1:], transitions[:1, 1:]])  # the entry state's row is last
    hmm.allowed.copy_(probabilities > 0)
    hmm.logits.copy_(probabilities.where(probabilities > 0, 1).log())
    if not all(parameter.isfinite().all() for parameter in hmm.parameters()):
        raise ValueError("a parameter is outside the range of float32")
    return hmm


def read_definition(path: Location, name: str | None) -> tuple[HMM, str]:
    """Return the HMM called `name` (in any letter case) or the only HMM in `path`, and its parameter kind."""
    text = read_text(path)
    try:
        parser = _DefinitionParser(text)
        for key, definition in parser.definitions.items():
            if len(parser.definitions) == 1 or (name and key.lower() == name.lower()):
                return _build_hmm(definition), parser.parameter_kind
        raise ValueError(f"has no model named {name}, only {list(parser.definitions)[:10]}")
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error
    except IndexError as error:
        raise InputError(f"{path}: the model definition is truncated") from error
    except (RuntimeError, OverflowError) as error:
        raise InputError(f"{path}: the model definition has inconsistent array sizes") from error


def read_hmm(path: Location, name: str | None = None) -> HMM:
    """Read the HMM in the definition file `path`. `name` selects one in a file that has several."""
    return read_definition(path, name)[0]


def _format_row(values: Tensor) -> str:
    return "".join(f" {value:e}" for value in values.tolist())


@torch.no_grad()
def write_hmm(path: Location, hmm: HMM, name: str, kind: str = "MFCC_E_D") -> None:
    """Write `hmm`, whose emission must be a `GaussianMixture`, as the model `name` on features of `kind`."""
    mixture = hmm.mixture
    dim, is_full, precisions = mixture.dim, mixture.covariance == "full", mixture.precisions.clone()
    lines = ["~o", f"<STREAMINFO> 1 {dim}", f"<VECSIZE> {dim}<NULLD><{kind}><{'FULLC' if is_full else 'DIAGC'}>"]
    lines += [f'~h "{name}"', "<BEGINHMM>", f"<NUMSTATES> {hmm.states + 2}"]
    for state, weights in enumerate(mixture.weights.tolist()):
        lines += [f"<STATE> {state + 2}", f"<NUMMIXES> {len(weights)}"]
        for k, weight in enumerate(weights):
            lines += [f"<MIXTURE> {k + 1} {weight:e}", f"<MEAN> {dim}", _format_row(mixture.means[state, k])]
            if is_full:
                lines += [f"<INVCOVAR> {dim}", *(_format_row(precisions[state, k, d, d:]) for d in range(dim))]
            else:
                lines += [f"<VARIANCE> {dim}", _format_row(1 / precisions[state, k])]
            lines.append(f"<GCONST> {dim * math.log(2 * math.pi) + float(mixture.log_variances[state, k].sum()):e}")
    # HTK requires an exit transition. An equal one from each state changes no decision.
    table = pad(hmm.get_exiting_table().exp().roll(1, 0), (1, 0, 0, 1))  # the entry state is first, and the exit last
    files.write(path, "\n".join([*lines, f"<TRANSP> {len(table)}", *map(_format_row, table), "<ENDHMM>", ""]))
