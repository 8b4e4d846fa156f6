import mcp_types

from segue.tools.mcp.results import convert_result
from support.mcp_server import PIXEL_PNG_BASE64


def test_image_data_is_removed_from_structured_content():
    content = [{"type": "image", "data": PIXEL_PNG_BASE64, "mimeType": "image/png"}]
    result = {"content": content, "structuredContent": {"content": content}}

    converted_result = convert_result(mcp_types.CallToolResult.model_validate(result), str)

    assert len(converted_result.images) == 1
    assert converted_result.value == {"content": [content[0] | {"data": "[binary]"}]}
