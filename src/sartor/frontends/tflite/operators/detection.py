"""The converter for the custom operator that decodes and filters an SSD detector's boxes."""

from sartor import ops
from sartor.frontends.importer.compose.quantization import dequantized
from sartor.frontends.tflite.options import DETECTION
from sartor.frontends.tflite.table import QUANTIZED, operator
from sartor.ir import Value, apply_all


@operator(DETECTION)
@operator(QUANTIZED + DETECTION)
def detection_post_process(
    encodings: Value,
    scores: Value,
    anchors: Value,
    *,
    num_classes: int,
    max_detections: int,
    max_classes_per_detection: int,
    nms_score_threshold: float | int,
    nms_iou_threshold: float | int,
    y_scale: float | int,
    x_scale: float | int,
    h_scale: float | int,
    w_scale: float | int,
    use_regular_nms: int = False,
    detections_per_class: int = 100,
) -> list[Value]:
    op = ops.DetectionPostProcess(
        num_classes,
        max_detections,
        nms_score_threshold,
        nms_iou_threshold,
        (y_scale, x_scale, h_scale, w_scale),
        max_classes_per_detection,
        detections_per_class if use_regular_nms else None,
    )
    return apply_all(op, *map(dequantized, (encodings, scores, anchors)))[: op.result_count]
