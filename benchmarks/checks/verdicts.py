"""What the programs that were written without sight of the checks deserve. These labels are a model's."""

#: The finding that names each independent mistake, or ``None`` if no check looks for it.
INDEPENDENT: dict[str, str | None] = {
    "decay_for_epochs_applied_to_batches": "vanished_rate",
    "accumulation_cleared_at_each_batch": "cleared_gradients",
    "scaled_gradients_clipped": "scaled_clipping",
    "fine_tuning_weights_kept_in_bf16": "rounded_updates",
    "residuals_broadcast_to_a_square": "broadcast_loss",
    "log_softmax_over_time": "missing_log_softmax",
    "divergence_term_added_as_a_number": "constant_loss_term",
    "attention_across_the_batch": "mixed_examples",
    "layers_in_a_plain_list": "untrained_weight",
    "labels_shifted_twice": "label_shift",
    "causal_mask_of_floats": "future_leak",
    "last_state_read_from_the_padding": "padding_counts",
    "ctc_blank_is_also_a_letter": "blank_in_targets",
    "functional_dropout_in_validation": "validation_dropout",
    "preview_leaves_the_model_in_eval": "left_in_eval_mode",
    "same_noise_at_every_step": None,
    "oversampled_before_the_split": "validation_overlap",
    "validation_images_not_normalised": "validation_scale",
    "hook_named_as_in_lightning": "misspelt_hook",
    "option_named_as_in_the_trainer": "misspelt_key",
}

#: Findings in other projects' code that are true of that code.
TRUE_FINDINGS = {
    # The softmax over the answer's start and end takes in the padded positions.
    "MPNetForQuestionAnswering": ["padding_counts"],
    # Its loss is -sum_alpha_T.sum().
    "ASR_alignment_forward/asr_alignment_forward_experiment": ["summed_loss"],
    # The model is not given the lengths, so it pools over the padding.
    "speaker_id/xvector_experiment": ["padding_counts"],
}
