import ast
import gc

from annalis.services.api.descriptions import describe_fields


def test_fields_are_described_while_finalizers_parse_other_code():
    class Litter:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            ast.parse("a + b")
            if littering:
                Litter()

    littering, document = True, {"title": "Lineage", "properties": {"agents": {}}}
    Litter()
    try:
        describe_fields(document)
    finally:
        littering = False
    assert document["properties"]["agents"] == {"description": "Theirs."}
    assert gc.isenabled()
