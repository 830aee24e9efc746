"""Seeded problems with known answers. See docs/exam.md."""
