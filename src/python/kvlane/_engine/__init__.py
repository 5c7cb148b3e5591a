"""What a serving engine's connector needs, and no engine owns.

An engine's scheduler turns its requests into commands. Each of its workers runs those on an agent,
and reports what has ended. Nothing here imports an engine.
"""
