"""Language knowledge: file kinds, syntax trees and outlines."""
