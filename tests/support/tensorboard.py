"""Reading TensorBoard's event files."""


def read_scalars(directory, tag):
    """Return the (step, value) pairs that TensorBoard shows for `tag`."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(directory)).Reload()
    return [(event.step, event.value) for event in events.Scalars(tag)]
