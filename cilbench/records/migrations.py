"""Bringing records of earlier formats up to date, in memory. Files are never rewritten."""

from cilbench.records.schema import Record
from cilbench.records.versions import SOURCE_PREFIX

FORMAT_1_DIGESTS = {
    "auto@1": ("3c32b36f4f10",),
    "auto@1+exits@1": ("8f80dbcf9e4f",),
    "auto@2": ("ea7e3d8dc1e6",),
    "auto@2+exits@1": ("d3db75d64b91",),
    "bic@1": ("692006b1ea60",),
    "bic@1+exits@1": ("570e7f6ee759", "53746e864936"),
    "dark-replay@1": ("45727917a56b",),
    "dark-replay@1+exits@1": ("813f25df3200", "e9e1a9f0d939"),
    "der-pruned@1": ("61151abf0853",),
    "der-pruned@1+exits@1": ("4124f7b0381c", "f949aa6387eb"),
    "der@1": ("f42836b0316d", "ba8c5638ca0d"),
    "der@1+exits@1": ("ea891bf6abc4", "caeaf84a1e18", "e56a9f121535"),
    "ewc@1": ("0bbd6bfcbeea",),
    "finetune@1": ("e9bba536256a",),
    "foster@1": ("064c3bdf6e10",),
    "foster@1+exits@1": ("d7854afb8ebb", "ce51111a3c3d"),
    "gdumb@1": ("2ded171452c1",),
    "gdumb@1+exits@1": ("16d072244ff6", "0b733dcd2b45"),
    "icarl@1": ("b02f962862d0",),
    "icarl@1+exits@1": ("c47838253b12", "f855c76b31ce"),
    "joint@1": ("e751106bb3ac",),
    "joint@1+exits@1": ("b2b12a739488", "8ecbdca90bbe"),
    "lwf@1": ("1d9f27df2e6b",),
    "memo@1": ("6a5277cde56f", "7946c2cdb52e"),
    "memo@1+exits@1": ("e86730e32e1b", "3b619bd8c9a2"),
    "parallel-streams@1": ("3f765ca37aa2",),
    "parallel-streams@1+exits@1": ("514ac39a2024", "b6fd51f8df4f"),
    "pnc@1": ("237b3b314037",),
    "pnc@1+exits@1": ("ec9c57b6f595",),
    "pnc@2": ("cb12d1170487",),
    "pnc@2+exits@1": ("755fb7fa2ce9",),
    "podnet@1": ("f0b0cffb358b",),
    "podnet@1+exits@1": ("842f715a8419", "b4401a8c4e84"),
    "replay@1": ("263619913972",),
    "replay@1+exits@1": ("0f6a55e3facc", "71730ea9149e", "6a2ee13c1c8b"),
    "routed-ensemble@1": ("5ca54bfd235c", "517007bcd32c"),
    "routed-ensemble@1+exits@1": ("3b3341f56269", "1ce4f20e8998"),
    "routed-head@1": ("e6b3044b188f",),
    "routed-head@1+exits@1": ("db69ee591211", "8c9e5d0a6b19"),
    "routed@1": ("2281c263462c", "68c96dfed99d"),
    "routed@1+exits@1": ("65e8abf57189", "3c3759bade17"),
    "wa@1": ("a4c6fdb4afda",),
    "wa@1+exits@1": ("6bf82bac18fe", "6fb4bcb2a2ad"),
}
"""For each version, the `strategy_digest` values that releases 0.1.0 to 0.5.0 wrote. Never edit an entry."""

_VERSIONS = {
    (version.partition("@")[0], digest): version
    for version, digests in FORMAT_1_DIGESTS.items()
    for digest in digests
}


def migrate_record(record: Record) -> Record:
    """Fill in the fields that the format of `record` lacks, and return it. `format` and `id` are kept."""
    if record.format == 1:
        unknown = SOURCE_PREFIX + record.strategy_digest
        record.strategy_version = _VERSIONS.get((record.strategy, record.strategy_digest), unknown)
        record.pretrained_digest = record.pretrained.rpartition(" ")[2]
    return record
