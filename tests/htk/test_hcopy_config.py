"""Every HCopy setting is followed, has no effect on the features, or is rejected."""

import pytest

from gender_torch.errors import InputError
from gender_torch.htk.hcopy_config import read_hcopy_config
from tests.support.htk import HCOPY_CONFIG

BASE_SETTINGS = {"hop_ms": 10, "window_ms": 32, "preemphasis": 0.97, "channels": 26}


def read_extended_config(directory, extra_text):
    (directory / "cfg").write_text(f"{HCOPY_CONFIG.read_text()}\n{extra_text}\n")
    return read_hcopy_config(directory / "cfg", "mfcc", 12500, 12)


@pytest.mark.parametrize(
    "line",
    [
        *("CEPSCALE = 10", "SOURCERATE = 625", "ADDDITHER = 1", "V1COMPAT = T", "USESILDET = TRUE", "NUMCEPS = 13"),
        *("MATTRANFN = lda", "CMEANDIR = cmn", "VARSCALEFN = var", "SOURCEKIND = LPC", "HWAVEFILTER = 'sox $'"),
        *("TARGETKIND = MFCC_E_D_Z", "TARGETKIND = MFCC_0_D", "TARGETKIND = PLP_E_D", "WINDOWSIZE = nan"),
        *("USEPOWER = T\nHREC: USEPOWER = F", "USEPOWER = T\nHCOPY: USEPOWER = F", "CEPSCALE = 2 TRACE = 1"),
    ],
)
def test_setting_that_changes_features_is_rejected_by_name(tmp_path, line):
    with pytest.raises(InputError, match=f"cfg: .*{line.split()[0]}"):
        read_extended_config(tmp_path, line)


@pytest.mark.parametrize(
    ("text", "changed_settings"),
    [
        ("SOURCERATE = 800.0\nCEPSCALE = 1.0\nV1COMPAT = FALSE\nADDDITHER = 0\nTARGETKIND = MFCC_E_K", {}),
        ("# USEPOWER = T\nHWAVE: BYTEORDER = VAX\nHREC: FORCEOUT = T\nHNET: NUMCHANS = 40", {}),
        ('numchans="24"  # was 26\r\nPREEMCOEF = .9', {"channels": 24, "preemphasis": 0.9}),
        ("HPARM: NUMCHANS = 22\nNUMCHANS = 24", {"channels": 22}),
    ],
)
def test_supported_settings_are_followed(tmp_path, text, changed_settings):
    assert read_extended_config(tmp_path, text) == BASE_SETTINGS | changed_settings


@pytest.mark.parametrize("directive", ['#include "sub/extra"', "# include sub/extra"])
def test_included_file_is_followed_and_validated(tmp_path, directive):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/extra").write_text("NUMCHANS = 24\nWINDOWSIZE = 250000")
    settings = read_extended_config(tmp_path, f"{directive}\nWINDOWSIZE = 200000")
    assert settings == BASE_SETTINGS | {"channels": 24, "window_ms": 20}
    (tmp_path / "sub/extra").write_text("CEPSCALE = 10")
    with pytest.raises(InputError, match="CEPSCALE"):
        read_extended_config(tmp_path, directive)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("#include absent", "does not exist"), ("#include cfg", "circular"), ("NUMCHANS 24", "line 14")],
)
def test_malformed_config_is_rejected(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read_extended_config(tmp_path, text)


def test_include_resolves_against_working_directory_unless_ambiguous(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "conf").mkdir()
    (tmp_path / "extra").write_text("NUMCHANS = 24")
    assert read_extended_config(tmp_path / "conf", "#include extra")["channels"] == 24
    (tmp_path / "conf/extra").write_text("NUMCHANS = 22")
    with pytest.raises(InputError, match="ambiguous"):
        read_extended_config(tmp_path / "conf", "#include extra")
