"""Geometries answer one question: which nodes, with which weights?"""
